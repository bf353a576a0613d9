// The state, to read, and the problem's terms_of, components_of and gradient_of.
{% set state_access = "read" %}
{% include "fragments/energy/state.wgsl" %}
{% include "fragments/energy/" ~ problem ~ ".wgsl" %}
