{% set code_bits = 5 %}
{% include "fragments/weights/with_minimum.wgsl" %}
