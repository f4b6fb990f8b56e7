apiVersion: v2
name: kvlodge
description: Serves LLMs with a prefix cache that is declared, enforced and measured for each tenant
type: application
version: 0.1.0
appVersion: 0.1.0
# The pods' preStop sleep needs 1.30.
kubeVersion: ">=1.30.0-0"
keywords: [llm, inference, kv-cache, operator]
