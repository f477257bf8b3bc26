# Save as .github/workflows/mirror.yml in a repository that holds your mirror.toml. In its settings, add
#   the secret   HF_TOKEN          a Hugging Face token with write access
#   the variable HUBQUANT_GIT_URL  the https address of hubquant's repository, with @<commit> to pin it
name: mirror

on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: mirror

jobs:
  mirror:
    runs-on: ubuntu-latest
    timeout-minutes: 360
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      # The calibrate extra needs torch. Its default build for Linux brings CUDA, which would fill the runner's disk.
      - run: pip install torch --index-url https://download.pytorch.org/whl/cpu
      - run: pip install "hubquant[calibrate] @ git+${HUBQUANT_GIT_URL:?Set this variable in the repository settings}"
        env:
          HUBQUANT_GIT_URL: ${{ vars.HUBQUANT_GIT_URL }}
      - run: hubquant mirror mirror.toml --max-time 5h --max-disk 12GB | tee summary.txt
        shell: bash  # This sets pipefail, so that a failed copy fails the job.
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
      # The indent makes the summary a code block. Whoever can read the repository can read the summary and the log.
      - name: Write the job summary
        if: always() && hashFiles('summary.txt') != ''
        run: sed 's/^/    /' summary.txt >> "$GITHUB_STEP_SUMMARY"
