# What the launch scripts share. They source it after setting $checkout.

# Whether a word is a flag or a key.path=value override, which ends the positional arguments.
is_option() {
    [[ $1 == -* || ($1 =~ ^(seed|output_dir|[a-z_]+(\.[a-z0-9_]+)+)= && ! -e $1) ]]
}

# Leaves in $positional up to $1 of the other arguments: those before the first option.
take_positional() {
    local most=$1
    shift
    positional=()
    while (($# > 0 && ${#positional[@]} < most)) && ! is_option "$1"; do
        positional+=("$1")
        shift
    done
}

require_deepspeed() {
    command -v deepspeed >/dev/null && return
    if [[ ! -x $checkout/.venv/bin/deepspeed ]]; then
        echo "deepspeed is not on the PATH. Run 'make setup' in $checkout, or activate your environment." >&2
        exit 2
    fi
    export PATH="$checkout/.venv/bin:$PATH" # DeepSpeed looks for ninja there too
}

# Runs a command with its output also in $1/training.log, and exits with its status.
run_logged() {
    local output=$1 log_writer
    shift
    require_deepspeed
    if ! { mkdir -p "$output" && : >>"$output/training.log"; } 2>/dev/null; then
        echo "Cannot write $output/training.log. Give a writable folder as OUTPUT." >&2
        exit 2
    fi

    # The log ignores signals: a stopped trainer still has a checkpoint to save and report.
    exec 3> >(
        trap '' INT TERM HUP PIPE
        exec tee -a "$output/training.log"
    )
    log_writer=$!

    supervise "$@" >&3 2>&1

    # The log ends when the last rank does, which can be after `deepspeed` itself.
    exec 3>&-
    wait_through_signals "$log_writer"
    exit "$status"
}

# Runs a command to its end and leaves its exit status in $status. A signal to the script goes straight
# to the ranks: DeepSpeed's launcher would kill them after 30 seconds, too soon for a large checkpoint.
supervise() {
    trap 'interrupted=1' INT TERM HUP
    "$@" &
    wait_through_signals "$!" stop_ranks
    status=$waited_status
}

# Waits for process $1, and runs the command $2 on it after each signal.
wait_through_signals() {
    while :; do
        interrupted=
        wait "$1" 2>/dev/null
        waited_status=$?
        # If the signal ended the process too, bash may have lost it, and would wait for ever.
        [[ $interrupted ]] && kill -0 "$1" 2>/dev/null || return 0
        "${2:-true}" "$1"
    done
}

stop_ranks() {
    local process word tree ranks=
    tree=$(process_tree "$1")
    for process in $tree; do
        while IFS= read -r -d '' word; do
            [[ $word == --local_rank=* ]] && ranks+=" $process"
        done 2>/dev/null <"/proc/$process/cmdline"
    done
    kill -TERM ${ranks:-$tree} 2>/dev/null # before there are ranks, there is nothing to save
}

process_tree() {
    local child
    echo "$1"
    for child in $(pgrep -P "$1" 2>/dev/null || cat /proc/"$1"/task/*/children 2>/dev/null); do
        process_tree "$child"
    done
}
