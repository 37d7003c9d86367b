version: 1
model_name: HuggingFaceTB/SmolLM2-135M-Instruct
tasks:
- name: paceline_recall
  metrics:
  - name: exact_match,number
    value: 0.775
- name: paceline_perplexity
  metrics:
  - name: word_perplexity,none
    value: 20.36
limit: 40
num_fewshot: null
rtol: 0.04
dtype: float32
max_model_len: 2048
