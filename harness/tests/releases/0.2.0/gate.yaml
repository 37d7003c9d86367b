version: 1
model_name: HuggingFaceTB/SmolLM2-135M-Instruct
tasks:
- name: paceline_recall
  metrics:
  - {name: "exact_match,number", value: 0.775}
- name: paceline_tool_calls
  metrics:
  - {name: stream_match, value: 1, rtol: 0}
limit: 40
rtol: 0.04
