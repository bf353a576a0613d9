# How models write tool calls: the choices of sampling.tool_format.
# signs: `auto` takes the first format with all of these in the chat template.
# markers: each begins the calls, in one of the `states` of conf/reasoning.yaml. In `opening`, it must begin the answer.
# Reading: `head` and `tail` are regular expressions around a `body`. That is an `object` with the name and the arguments,
#   a `list` of those, or only the arguments, as `json` or `xml`; then `head` has the name.
# Writing, for the grammar: one of `openings`, one of `calls`, and `closing`. `between` leads to a further call, or is null
#   if there can be none. Each marker begins an opening. `leads` has, by state, what precedes a call that is required.
# stop: what ends the output after a call, even if it is none of the stop tokens.
# in_content: the templates have no place for earlier calls, which go into the message's text.
qwen_xml:
  signs: [<tool_call>, <function=, <parameter=]
  markers: [<tool_call>]
  states: [opening, answer]
  head: '<tool_call>\s*<function=(?P<name>[^>\s]+)>'
  body: xml
  tail: '</function>\s*</tool_call>'
  openings: ["<tool_call>\n"]
  calls: ["<function=NAME>\nARGUMENTS</function>"]
  between: "\n</tool_call>\n<tool_call>\n"
  closing: "\n</tool_call>"
  leads: {}
  stop: null
  in_content: false
apriel:
  signs: ['<tool_calls>[', ']</tool_calls>']
  markers: [<tool_calls>]
  states: [opening, answer]
  head: <tool_calls>
  body: list
  tail: </tool_calls>
  openings: ['<tool_calls>[']
  calls: ['{"name": "NAME", "arguments": ARGUMENTS}', '{"name": "NAME", "arguments": ARGUMENTS, "id": "CALLID"}']
  between: ', '
  closing: ']</tool_calls>'
  leads: {}
  stop: null
  in_content: false
hermes:
  signs: [<tool_call>, </tool_call>, '"arguments']
  markers: [<tool_call>]
  states: [opening, answer]
  head: <tool_call>
  body: object
  tail: </tool_call>
  openings: ["<tool_call>\n"]
  calls: ['{"name": "NAME", "arguments": ARGUMENTS}']
  between: "\n</tool_call>\n<tool_call>\n"
  closing: "\n</tool_call>"
  leads: {}
  stop: null
  in_content: false
llama3:
  signs: [<|start_header_id|>, ipython, '"parameters"']
  markers: ['{"name', '{"type": "function', <|python_tag|>]
  states: [opening]
  head: '(<\|python_tag\|>)?'
  body: object
  tail: ';?'
  openings:
    - '{"name": '
    - '{"type": "function", "name": '
    - '<|python_tag|>{"name": '
    - '<|python_tag|>{"type": "function", "name": '
  calls: ['"NAME", "parameters": ARGUMENTS']
  between: null
  closing: '}'
  leads: {}
  stop: null
  in_content: false
mistral:
  signs: ['[TOOL_CALLS]', '[ARGS]']
  markers: ['[TOOL_CALLS]']
  states: [opening, answer]
  head: '\[TOOL_CALLS\]\s*(?P<name>[^\[\s]+)(\[CALL_ID\]\w*)?\[ARGS\]'
  body: json
  tail: ''
  openings: ['[TOOL_CALLS]']
  calls: ['NAME[ARGS]ARGUMENTS', 'NAME[CALL_ID]CALLID[ARGS]ARGUMENTS']
  between: '[TOOL_CALLS]'
  closing: ''
  leads: {}
  stop: null
  in_content: false
mistral_list:
  signs: ['[TOOL_CALLS]']
  markers: ['[TOOL_CALLS]']
  states: [opening, answer]
  head: '\[TOOL_CALLS\]'
  body: list
  tail: ''
  openings: ['[TOOL_CALLS][', '[TOOL_CALLS] [']
  calls: ['{"name": "NAME", "arguments": ARGUMENTS}', '{"name": "NAME", "arguments": ARGUMENTS, "id": "CALLID"}']
  between: ', '
  closing: ']'
  leads: {}
  stop: null
  in_content: false
granite:
  signs: [<|tool_call|>, <|start_of_role|>]
  markers: [<|tool_call|>, <tool_call>]
  states: [opening, answer]
  head: '<\|tool_call\|>|<tool_call>'
  body: list
  tail: ''
  openings: ['<|tool_call|>[', '<tool_call>[']
  calls: ['{"name": "NAME", "arguments": ARGUMENTS}']
  between: ', '
  closing: ']'
  leads: {}
  stop: null
  in_content: true
gpt_oss:
  signs: [<|channel|>, <|call|>]
  markers: [to=functions]
  states: [opening, header]
  head: 'to=functions\.(?P<name>[^<\s]+)[^{]*?<\|message\|>'
  body: json
  tail: '(<\|call\|>)?'
  openings: [to=functions.]
  calls: ['NAME <|constrain|>json<|message|>ARGUMENTS', 'NAME<|channel|>commentary json<|message|>ARGUMENTS']
  between: null
  closing: ''
  leads: {opening: '<|channel|>commentary ', header: '<|start|>assistant<|channel|>commentary '}
  stop: <|call|>
  in_content: false
