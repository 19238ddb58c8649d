# Headless: gRPC keeps one connection, so a cluster IP would pin each caller to one replica.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "headrace.name" . }}
  labels: {{- include "headrace.replicaLabels" . | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "headrace.replicaLabels" . | nindent 4 }}
  ports:
    - {name: grpc, port: 50051, appProtocol: {{ ternary "tls" "grpc" (not (empty .Values.tls.secret)) }}}
    - {name: metrics, port: 9470, appProtocol: http}
{{- if (.Values.http).enabled }}
---
# HTTP clients open a connection for each call that runs, so a cluster IP spreads them.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "headrace.name" . }}-http
  labels: {{- include "headrace.replicaLabels" . | nindent 4 }}
spec:
  selector: {{- include "headrace.replicaLabels" . | nindent 4 }}
  ports:
    - {name: http, port: 8000, appProtocol: {{ ternary "https" "http" (not (empty .Values.tls.secret)) }}}
{{- end }}
