name: numpy
