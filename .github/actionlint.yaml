self-hosted-runner:
  labels: [sm100]
