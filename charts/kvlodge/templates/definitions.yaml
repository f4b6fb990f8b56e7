{{- /* These are templates because Helm never upgrades what is in a chart's crds folder. */}}
{{- if .Values.crds.enabled }}
{{- range $file := .Files.Glob "definitions/*.yaml" }}
{{- $definition := toString $file | fromYaml }}
{{- $live := lookup $definition.apiVersion $definition.kind "" $definition.metadata.name }}
{{- $owner := list (dig "metadata" "annotations" "meta.helm.sh/release-namespace" "" $live) (dig "metadata" "annotations" "meta.helm.sh/release-name" "" $live) }}
{{- if or (not $live) (deepEqual $owner (list $.Release.Namespace $.Release.Name)) }}
{{- $_ := set $definition.metadata "annotations" (dict "helm.sh/resource-policy" "keep" "argocd.argoproj.io/sync-options" "Delete=false,Prune=false") }}
---
{{ toYaml $definition }}
{{- end }}
{{- end }}
{{- end }}
