apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: paceline
      app.kubernetes.io/instance: {{ .Release.Name | quote }}
  template:
    metadata:
      labels: *labels
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, fsGroup: 1000}
      terminationGracePeriodSeconds: {{ add .Values.shutdownSeconds 10 }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      containers:
        - name: paceline
          image: {{ .Values.image | quote }}
          args:
            - {{ required "model names what to serve" .Values.model | quote }}
            - --port={{ .Values.port }}
            - --shutdown-timeout={{ .Values.shutdownSeconds }}
            {{- range .Values.args }}
            {{- /* As JSON, a large number keeps its digits. */}}
            - {{ ternary . (toJson .) (kindIs "string" .) | quote }}
            {{- end }}
          # A later source overrides an earlier one.
          envFrom:
            - secretRef: {name: {{ .Release.Name }}-api-key}
            {{- with .Values.secret }}
            - secretRef: {name: {{ quote . }}}
            {{- end }}
          ports:
            - {name: http, containerPort: {{ .Values.port }}}
          startupProbe:
            httpGet: &health {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: {{ div .Values.startupSeconds 2 | max 1 }}
          readinessProbe: {httpGet: *health, periodSeconds: 5, timeoutSeconds: 5}
          livenessProbe: {httpGet: *health, periodSeconds: 10, timeoutSeconds: 10}
          resources: {{ toJson (.Values.resources | default dict) }}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: cache
          {{- with .Values.cacheClaim }}
          persistentVolumeClaim: {claimName: {{ quote . }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
        # NCCL needs more than a container's 64 MiB.
        - {name: shared-memory, emptyDir: {medium: Memory}}
