{{- $name := printf "%s-api-key" .Release.Name }}
{{- /* An upgrade keeps the key that is already in the cluster. */}}
{{- $existing := lookup "v1" "Secret" .Release.Namespace $name }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
data:
  VLLM_API_KEY: {{ dig "data" "VLLM_API_KEY" (randAlphaNum 43 | b64enc) $existing | quote }}
