{# Declares NAME_0 and so on: one chunk of each of `count` rows. Left to themselves, compilers read a quad word by word. #}
{% macro load_rows(name, count, first_row, chunk) %}
{% for row in range(count) %}
{% if planes and count % 4 == 0 %}
{% if row % 4 == 0 %}
    let {{ name }}_quad_{{ row // 4 }} = load_quad(tile.expert, ({{ first_row }}) / 4u + {{ row // 4 }}u, {{ chunk }});
{% endif %}
    let {{ name }}_{{ row }} = {{ name }}_quad_{{ row // 4 }}[{{ row % 4 }}];
{% else %}
    let {{ name }}_{{ row }} = load_weights(tile.expert, {{ first_row }} + {{ row }}u, {{ chunk }});
{% endif %}
{% endfor %}
{% endmacro %}
