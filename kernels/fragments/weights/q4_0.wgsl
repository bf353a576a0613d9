{% set code_bits = 4 %}
{% include "fragments/weights/symmetric.wgsl" %}
