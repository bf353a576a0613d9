{% set code_bits = 8 %}
{% include "fragments/weights/symmetric.wgsl" %}
