# Read by every shell that the agent starts. It must work in bash 3.2, which macOS has.

# Writes what a later shell needs to carry on from this one to $1.new, and the directory to $2.new.
__gpulaunch_save() {
    local __gpulaunch_name __gpulaunch_names=()
    for __gpulaunch_name in {a..z} {A..Z} _; do
        builtin eval "__gpulaunch_names+=(\"\${!$__gpulaunch_name@}\")"
    done
    builtin printf %s "$PWD" >|"$2.new"
    {
        builtin shopt -p
        builtin shopt -po pipefail
        builtin umask -p
        builtin printf 'builtin cd -- %q\n' "$PWD"
        for __gpulaunch_name in "${__gpulaunch_names[@]}"; do
            case $__gpulaunch_name in
                __gpulaunch_* | GPULAUNCH_KEEPER | BASH | BASH_* | BASHOPTS | BASHPID | DIRSTACK) ;;
                EPOCHREALTIME | EPOCHSECONDS | EUID | FUNCNAME | GROUPS | HISTCMD | LINENO | _) ;;
                PIPESTATUS | PPID | PWD | RANDOM | SECONDS | SHELLOPTS | SHLVL | SRANDOM | UID) ;;
                *) builtin declare -p "$__gpulaunch_name" ;;
            esac
        done
        builtin declare -f
        builtin alias -p
        builtin echo '# whole'
    } >|"$1.new"
}

# Tidies an interactive shell that has just read its start-up files. $1 is the agent's code, and the
# other arguments are NAME=VALUE.
__gpulaunch_settle() {
    builtin unalias -a # With no terminal, `cp -i` and its like would silently do nothing.
    builtin unset PS1 PS2 PROMPT_COMMAND HISTFILE GPULAUNCH_PROFILE
    builtin cd
    builtin export PYTHONUNBUFFERED=1 "${@:2}"
    PATH=$PATH:${1%/*}/bin # Has a `python`, for machines with only `python3`.
    builtin declare -F conda >/dev/null && return
    # `conda activate` needs conda's shell hook: load it on first use, wherever conda is by then.
    conda() {
        local hook
        hook=$(__gpulaunch_environment hook) || return
        unset -f conda
        eval "$hook"
        conda "$@"
    }
}

# The ERR trap of the set-up script $1: shows the line that failed.
__gpulaunch_stopped() {
    local status=$? frame line=
    [[ $- == *e* && $BASH_SUBSHELL == 0 ]] || return 0
    for ((frame = 1; frame < ${#BASH_SOURCE[@]}; frame++)); do
        [[ -z $line && ${BASH_SOURCE[frame]} == "$1" ]] && line=${BASH_LINENO[frame - 1]}
    done
    [[ -z $line ]] || echo "set-up stopped at line $line: $(sed -n "${line}p" "$1")" >&2
    exit "$status"
}
