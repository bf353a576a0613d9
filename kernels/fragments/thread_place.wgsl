{# A thread's place among the row_threads x token_threads of a tiled matmul. #}
{% if row_threads % 2 == 0 and token_threads % 2 == 0 %}
    // Four neighbouring threads take a square. Two of them then always read the same values, which makes a read cheaper.
    let own_rows = thread / 4u % {{ row_threads // 2 }}u * 2u + thread % 2u;
    let own_tokens = thread / {{ 2 * row_threads }}u % {{ token_threads // 2 }}u * 2u + thread / 2u % 2u;
{% else %}
    let own_rows = thread % {{ row_threads }}u;
    let own_tokens = thread / {{ row_threads }}u % {{ token_threads }}u;
{% endif %}
