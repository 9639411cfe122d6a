# What the launch scripts share. They source it after setting $checkout.

# Whether a word is a flag or a key.path=value override, which ends the positional arguments.
is_option() {
    [[ $1 == -* || ($1 =~ ^(seed|output_dir|[a-z_]+(\.[a-z0-9_]+)+)= && ! -e $1) ]]
}

require_deepspeed() {
    command -v deepspeed >/dev/null && return
    if [[ ! -x $checkout/.venv/bin/deepspeed ]]; then
        echo "deepspeed is not on the PATH. Run 'make setup' in $checkout, or activate your environment." >&2
        exit 2
    fi
    export PATH="$checkout/.venv/bin:$PATH" # DeepSpeed looks for ninja there too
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
