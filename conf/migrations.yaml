# What each schema_version changed. Entries of a released version are never edited.
# added: a field that older configs lack, with the value that keeps their results. A * stands for each item of a list,
#   and `choices` limits it to sections of those names.
# retired: a key that no longer acts. It is still accepted, with a notice that gives `reason`; keys with one reason
#   share it. Programs that read the key on a `class` of the config get `value`.
added:
  - {version: 2, key: task.chat_variables, value: {}, choices: [generate, structured, network, evolve, train]}
  - {version: 2, key: server.chat_max_tokens, value: null}
  - {version: 2, key: sampling.reasoning_format, value: null}
  - {version: 2, key: sampling.max_reasoning_tokens, value: null}
  - {version: 2, key: sampling.tool_format, value: null}
  - {version: 2, key: kernels.fma, value: native, choices: [wgsl]}
  - {version: 2, key: kernels.product, value: [{when: [tokens <= 16], kernel: row}, {when: [], kernel: tiled}], choices: [wgsl]}
  - {version: 2, key: kernels.int8_product, value: [{when: [], tokens: 64, rows: 64, depth: 64, thread_tokens: 4, thread_rows: 4}], choices: [wgsl]}
  - {version: 2, key: task.data, value: null, choices: [score]}
  - {version: 2, key: task.context, value: null, choices: [score]}
  - {version: 2, key: task.text, value: null, choices: [score]}
  - {version: 2, key: task.words, value: null, choices: [score]}
  - {version: 2, key: task.bytes, value: null, choices: [score]}
  - {version: 2, key: model.rope_factors, value: short}
  - {version: 2, key: "task.experts.*.model.rope_factors", value: short}
  - {version: 2, key: task.lora.source, value: null}
  - {version: 2, key: notes, value: null}
  - {version: 2, key: tags, value: []}
  - {version: 2, key: interventions, value: []}
  - {version: 2, key: arithmetic, value: {name: float32}}
retired:
  - {version: 2, key: "kernels.row_product.*.variant", class: RowRuleConfig, value: shared, reason: the lanes of a sum always meet in workgroup memory}
  - {version: 2, key: kernels.row_tile, choices: [numpy], class: NumpyKernelsConfig, value: 1, reason: &plain kernels=numpy has no settings}
  - {version: 2, key: kernels.row_band_bytes, choices: [numpy], class: NumpyKernelsConfig, value: 786432, reason: *plain}
  - {version: 2, key: kernels.tile_tokens, choices: [numpy], class: NumpyKernelsConfig, value: 64, reason: *plain}
  - {version: 2, key: kernels.tile_rows, choices: [numpy], class: NumpyKernelsConfig, value: 384, reason: *plain}
  - {version: 2, key: task.numpy.row_band_bytes, class: CpuCandidatesConfig, value: [], reason: *plain}
  - {version: 2, key: task.numpy.tile_rows, class: CpuCandidatesConfig, value: [], reason: *plain}
