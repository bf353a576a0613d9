var<workgroup> terms: array<f32, {{ threads }}>;

// Every thread gets the sum of all threads' terms.
fn workgroup_sum(thread: u32, term: f32) -> f32 {
    workgroupBarrier();
    terms[thread] = term;
{% for half in halvings(threads) %}
    workgroupBarrier();
    if thread < {{ half }}u { terms[thread] += terms[thread + {{ half }}u]; }
{% endfor %}
    workgroupBarrier();
    return terms[0];
}
