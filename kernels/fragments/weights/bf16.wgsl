alias StoredChunk = vec4<u32>;

{% set widening = "decode" %}
{% include "fragments/bfloat16.wgsl" %}
