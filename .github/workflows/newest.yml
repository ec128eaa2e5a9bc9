name: Newest servers

# A changed signature turns a plugin off for its users. This finds it on the day of the release.
on:
  schedule:
    - cron: "17 5 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  stacks:
    name: Inside the newest wheels of vLLM and SGLang
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: .ci/stacks --newest
