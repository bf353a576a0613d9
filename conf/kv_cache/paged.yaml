name: paged
max_seq_len: 8192
dtype: f16
page_size: 16
num_pages: auto
prefix_cache: true
