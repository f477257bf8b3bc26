#!/bin/sh
# Schedules a daily mirror on Hugging Face Jobs, which needs credit and `hf auth login` with a write token:
#   sh hf-jobs.sh GIT_URL mirror.toml
# GIT_URL is the https address of hubquant's repository, with @<commit> to pin it.
# The config is stored in the job, so it can name recipes and texts only on the Hub. To change it, delete the job
# (`hf jobs scheduled delete`) and run this again.
set -eu
url=${1:?Give the git URL of hubquant}
config=$(cat "${2:?Give the path of your mirror.toml}")

hf jobs scheduled run --name hubquant-mirror --flavor cpu-basic --timeout 6h --secrets HF_TOKEN \
    --env "HUBQUANT_GIT_URL=$url" --env "MIRROR_CONFIG=$(printf %s "$config" | base64 | tr -d '\n')" \
    -- @daily python:3.12 sh -ec '
        pip install -q torch --index-url https://download.pytorch.org/whl/cpu
        pip install -q "hubquant[calibrate] @ git+$HUBQUANT_GIT_URL"
        echo "$MIRROR_CONFIG" | base64 -d > mirror.toml
        hubquant mirror mirror.toml --max-time 5h --max-disk 40GB'
