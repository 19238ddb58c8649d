{{- $own := dict "host" "0.0.0.0" "port" 50051 "metrics-port" 9470 }}
{{- $_ := set $own "drain-notice-s" .Values.drain.noticeSeconds }}
{{- $_ = set $own "drain-timeout-s" .Values.drain.timeoutSeconds }}
{{- if .Values.tls.secret }}
{{- $own = merge $own (dict "tls-cert" "/secrets/tls/tls.crt" "tls-key" "/secrets/tls/tls.key") }}
{{- end }}
{{- if .Values.tls.mutual }}
{{- $_ = required "tls.mutual needs tls.secret" .Values.tls.secret }}
{{- $_ = set $own "tls-client-ca" "/secrets/tls/ca.crt" }}
{{- end }}
{{- if .Values.tokenSecret }}
{{- $_ = set $own "token-file" "/secrets/tokens/tokens" }}
{{- end }}
{{- if .Values.adminTokenSecret }}
{{- $own = merge $own (dict "admin" true "admin-token-file" "/secrets/admin-tokens/tokens") }}
{{- end }}
{{- if (.Values.http).enabled }}
{{- $_ = set $own "http-port" 8000 }}
{{- end }}
{{- if .Values.gateway.enabled }}
{{- $_ = set $own "vllm-api" true }}
{{- end }}
{{- range $flag, $value := .Values.settings }}
{{- if hasKey $own $flag }}
{{- fail (printf "settings.%s is set by the chart; see values.yaml" $flag) }}
{{- end }}
{{- $_ = set $own $flag $value }}
{{- end }}
{{- /* A flag wins over its variable, so these give way to `env` as well as to `settings`. */}}
{{- $defaults := dict }}
{{- range $resource, $amount := (.Values.resources | default dict).limits }}
{{- if and (hasPrefix "nvidia.com/" $resource) (int $amount) }}
{{- $_ = set $defaults "device" "cuda" }}
{{- end }}
{{- end }}
{{- /* The gateway finds new pods itself, and its Abort must arrive on the call's connection. */}}
{{- if not .Values.gateway.enabled }}
{{- $_ = set $defaults "max-connection-age-s" 300 }}
{{- end }}
{{- range .Values.env }}
{{- if hasPrefix "HEADRACE_" .name }}
{{- $_ = unset $defaults (trimPrefix "HEADRACE_" .name | lower | replace "_" "-") }}
{{- end }}
{{- end }}
{{- range $flag, $value := $defaults }}
{{- if not (hasKey $own $flag) }}
{{- $_ = set $own $flag $value }}
{{- end }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "headrace.name" . }}
  labels: {{- include "headrace.replicaLabels" . | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ add .Values.startupSeconds 600 }}
  # A surge alone would wait forever on a cluster with no spare GPU.
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 1}
  selector:
    matchLabels: {{- include "headrace.replicaLabels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "headrace.replicaLabels" . | nindent 8 }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      enableServiceLinks: false # their HEADRACE_* variables could be taken for settings
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ addf .Values.drain.noticeSeconds .Values.drain.timeoutSeconds 10 | ceil | int }}
      securityContext: {{- include "headrace.podSecurity" . | nindent 8 }}
      {{- with .Values.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ toJson .Values.affinity }}
      containers:
        - name: headrace
          image: {{ required "image is required" .Values.image | quote }}
          command: [headrace, serve]
          args:
            - {{ required "model is required" .Values.model | quote }}
            {{- range $flag, $value := $own }}
            {{- if kindIs "bool" $value }}
            - {{ printf "--%s%s" (ternary "" "no-" $value) $flag | quote }}
            {{- else if kindIs "slice" $value }}
            {{- range $value }}
            - {{ printf "--%s=%s" $flag (include "headrace.text" .) | quote }}
            {{- end }}
            {{- else if not (kindIs "invalid" $value) }}
            - {{ printf "--%s=%s" $flag (include "headrace.text" $value) | quote }}
            {{- end }}
            {{- end }}
          env: {{ toJson .Values.env }}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: metrics, containerPort: 9470}
            {{- if (.Values.http).enabled }}
            - {name: http, containerPort: 8000}
            {{- end }}
          resources: {{ toJson .Values.resources }}
          securityContext: {{- include "headrace.containerSecurity" . | nindent 12 }}
          startupProbe:
            {{- include "headrace.servingProbe" . | nindent 12 }}
            periodSeconds: 2
            failureThreshold: {{ div .Values.startupSeconds 2 | max 1 }}
          readinessProbe:
            {{- include "headrace.servingProbe" . | nindent 12 }}
            periodSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: shm, mountPath: /dev/shm}
            {{- if .Values.tls.secret }}
            - {name: tls, mountPath: /secrets/tls, readOnly: true}
            {{- end }}
            {{- if .Values.tokenSecret }}
            - {name: tokens, mountPath: /secrets/tokens, readOnly: true}
            {{- end }}
            {{- if .Values.adminTokenSecret }}
            - {name: admin-tokens, mountPath: /secrets/admin-tokens, readOnly: true}
            {{- end }}
      volumes:
        - {name: shm, emptyDir: {medium: Memory}} # NCCL needs more than the default 64 MiB
        - name: cache
          {{- .Values.cacheVolume | default (dict "emptyDir" dict) | toYaml | nindent 10 }}
        {{- with .Values.tls.secret }}
        - {name: tls, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- with .Values.tokenSecret }}
        - {name: tokens, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- with .Values.adminTokenSecret }}
        - {name: admin-tokens, secret: {secretName: {{ quote . }}}}
        {{- end }}
