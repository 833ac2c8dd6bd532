"""The GitHub Actions workflow of a new repository."""

PATH = ".github/workflows/seatrial.yml"
WORKFLOW = """\
# Judges a pull request against its base. Unlike pull_request_target, pull_request gives a fork no secret.
name: seatrial
on: pull_request
permissions:
  contents: read
concurrency:
  group: seatrial-${{ github.ref }}
  cancel-in-progress: true
jobs:
  against-base:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 2  # the merge of the pull request, and its base
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install --constraint requirements.lock .
      - name: Run the suite beside its base
        run: |
          # Until the token is printed again, no line of a test's log is taken for a command to the runner.
          token=$(openssl rand -hex 16)
          echo "::stop-commands::$token"
          trap 'echo "::$token::"' EXIT
          seatrial run smoke --workdir . --against HEAD^1 \\
            --markdown "$GITHUB_STEP_SUMMARY" --junit "$RUNNER_TEMP/junit.xml"
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: junit
          path: ${{ runner.temp }}/junit.xml
"""
