{% set code_bits = 4 %}
{% include "fragments/weights/with_minimum.wgsl" %}
