{{- if .Values.networkPolicy.enabled }}
{{- range coalesce .Values.networkPolicy.namespaces .Values.watchNamespaces (list .Release.Namespace) }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "kvlodge.metadata" (list $ dict .) }}
spec:
  podSelector:
    {{- include "kvlodge.daemonSelector" $ | nindent 4 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}]
    - ports: [{port: 8001}]
      from:
        - podSelector:
            {{- include "kvlodge.daemonSelector" $ | nindent 12 }}
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ quote $.Release.Namespace }}}
          podSelector:
            matchLabels:
              {{- include "kvlodge.selector" $ | nindent 14 }}
        {{- range $.Values.networkPolicy.adminFrom }}
        - {{ toJson . }}
        {{- end }}
{{- end }}
{{- end }}
