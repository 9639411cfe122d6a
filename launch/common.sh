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

# Runs a command to its end and leaves its exit status in $status. A signal to the script goes to every
# process under it, because on one node `deepspeed` dies of SIGTERM and leaves its ranks running.
supervise() {
    trap 'interrupted=1; kill -TERM $(process_tree "$!") 2>/dev/null' INT TERM HUP
    "$@" &
    wait_through_signals "$!"
    status=$waited_status
}

wait_through_signals() {
    interrupted=1
    while [[ $interrupted ]]; do
        interrupted=
        wait "$1" 2>/dev/null
        waited_status=$?
    done
}

process_tree() {
    local child
    echo "$1"
    for child in $(pgrep -P "$1" 2>/dev/null || cat /proc/"$1"/task/*/children 2>/dev/null); do
        process_tree "$child"
    done
}
