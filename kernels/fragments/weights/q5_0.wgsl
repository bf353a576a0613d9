{% set code_bits = 5 %}
{% include "fragments/weights/symmetric.wgsl" %}
