%YAML 1.1
---
apiVersion: v1
kind: Secret
metadata: {name: keys}
stringData:
  acme: |
    example-key-of-acme
    "two"
...
--- # empty
---
apiVersion: kvlodge.dev/v1alpha1
kind: CachePolicy
metadata: {name: teams}
spec:
  tenants:
    - name: !!str acme
      apiKeySecretRef: &key {name: keys, key: acme}
      salt: {secretRef: {<<: *key}}
  sharedPrefixes:
    - name: 'note'
      text: >-
        folded
        text
---
apiVersion: kvlodge.dev/v1alpha1
kind: InferenceModel
metadata: {name: smol}
spec: {source: {path: "/m\x41"}, kvCache: {memory: 1e9}, cachePolicyRef: {name: teams}}
