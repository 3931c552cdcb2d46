# This folder is the chart, so that it can install the alerts and the dashboard that lie here.
apiVersion: v2
name: aginfer
description: SGLang engines with aginfer sidecars, behind SGLang's gateway
version: 0.2.0
appVersion: 0.2.0
# The daemon is a sidecar container.
kubeVersion: ">=1.29.0-0"
