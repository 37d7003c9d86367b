apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
spec:
  selector:
    app.kubernetes.io/name: paceline
    app.kubernetes.io/instance: {{ .Release.Name | quote }}
  ports:
    - {name: http, port: {{ .Values.port }}, targetPort: http}
