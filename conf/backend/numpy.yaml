defaults:
  - override /kernels@_global_.kernels: numpy

name: numpy
threads: auto
