# Runs steps side by side and times them, for .ci/run and .ci/slow, which source this from the project's root.

cache=${XDG_CACHE_HOME:-$HOME/.cache}/widelane-tests
# A fresh clone reuses the dependencies that an earlier run built.
if [ -n "${CI:-}" ]; then
    export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$cache/target} CARGO_INCREMENTAL=0
fi
target=${CARGO_TARGET_DIR:-$PWD/target}

logs=$(mktemp -d)
touch "$logs/times"
trap 'rm -rf "$logs"' EXIT
# Bash makes background jobs ignore Ctrl-C, so each gets a process group, and the groups are stopped from here.
set -m
trap 'for job in $(jobs -p); do kill -- "-$job"; done; exit 130' INT TERM

# usage: step NAME COMMAND...
# The output is held until the command ends, so that steps do not interleave. A failure does not stop later steps.
step() {
    local name=$1 log result=ok seconds TIMEFORMAT='%0R %0U %0S'
    shift
    log=$(mktemp -p "$logs")
    seconds=$({ time "$@" </dev/null >"$log" 2>&1; } 2>&1) || result=FAILED
    read -r wall user system <<<"$seconds"
    (
        flock 9
        printf '%-7s %5d %5d  %s\n' "$result" "$wall" $((user + system)) "$name" >&9
        printf '\n==== %s: %s after %d s\n' "$name" "$result" "$wall"
        cat "$log"
    ) 9>>"$logs/times"
}

# usage: lane NICENESS FUNCTION
# Starts a function of steps in the background. A nicer lane takes the CPU that the others leave.
lane() {
    {
        renice -n "$(($(nice) + $1))" -p "$BASHPID" >/dev/null
        "$2"
    } &
}

# Waits for every lane. If any step has failed, it prints the times and exits.
wait_for_lanes() {
    local job
    for job in $(jobs -p); do
        wait "$job" || echo "FAILED      -     -  a lane ended early" >>"$logs/times"
    done
    if grep -q ^FAILED "$logs/times"; then
        print_times
        exit 1
    fi
}

print_times() {
    printf '\nresult   wall   CPU  step (times in seconds)\n'
    cat "$logs/times"
    printf 'In all: %d min %d s\n' $((SECONDS / 60)) $((SECONDS % 60))
}
