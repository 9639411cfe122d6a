#!/usr/bin/env bash
# Trains on two local DeepSpeed ranks. The default config is the quickstart.
# Usage: local.sh [CONFIG] [key.path=value ...] [--resume]
set -u
checkout=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")
source "$checkout/launch/common.sh"

config=
if (($# > 0)) && ! is_option "$1"; then
    config=$1
    shift
fi

require_deepspeed
export GLOO_SOCKET_IFNAME=${GLOO_SOCKET_IFNAME:-lo}
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
export PYTHONPATH=$checkout${PYTHONPATH:+:$PYTHONPATH}

supervise deepspeed --master_addr 127.0.0.1 --num_gpus 2 \
    --module rlhf train "${config:-$checkout/configs/quickstart.yaml}" "$@"
exit "$status"
