# Read by every shell that the agent starts. It must work in bash 3.2, which macOS has.

# Writes what a later shell needs to carry on from this one to $1. The directory comes first, ended
# by a NUL. It starts no process, because it runs after every command.
__gpulaunch_save() {
    local IFS=$'\n' __gpulaunch_all __gpulaunch_name
    builtin compgen -v >|"$1.names" || # Some builds lack it, and have only this slower way.
        for __gpulaunch_name in {a..z} {A..Z} _; do
            builtin eval "builtin printf '%s\n' \"\${!$__gpulaunch_name@}\""
        done >|"$1.names"
    builtin read -rd '' __gpulaunch_all <"$1.names"
    if [[ $__gpulaunch_all != "${__gpulaunch_seen-}" ]]; then
        __gpulaunch_seen=$__gpulaunch_all __gpulaunch_kept=PATH
        for __gpulaunch_name in $__gpulaunch_all; do
            case $__gpulaunch_name in
                __gpulaunch_* | GPULAUNCH_KEEPER | BASH | BASH_* | BASHOPTS | BASHPID | DIRSTACK) ;;
                EPOCHREALTIME | EPOCHSECONDS | EUID | FUNCNAME | GROUPS | HISTCMD | LINENO | _) ;;
                PIPESTATUS | PPID | PWD | RANDOM | SECONDS | SHELLOPTS | SHLVL | SRANDOM | UID) ;;
                IFS | PATH) ;;
                *) __gpulaunch_kept+=$IFS$__gpulaunch_name ;;
            esac
        done
    fi
    {
        builtin printf '%s\0builtin cd -- %q\n' "$PWD" "$PWD"
        builtin shopt -p
        builtin shopt -po pipefail
        builtin umask -p
        builtin declare -p $__gpulaunch_kept
        builtin declare -f
        builtin alias -p
        builtin echo '# whole'
    } >|"$1"
}

# Tidies an interactive shell that has just read its start-up files. $1 is the agent's code, and the
# other arguments are NAME=VALUE.
__gpulaunch_tidy() {
    builtin unalias -a # With no terminal, `cp -i` and its like would silently do nothing.
    builtin unset PS1 PS2 PROMPT_COMMAND HISTFILE GPULAUNCH_PROFILE
    builtin cd
    builtin export PYTHONUNBUFFERED=1 "${@:2}"
    PATH=$PATH:$1 # Has a `python`, for machines with only `python3`.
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
    local frame line=
    [[ $- == *e* && $BASH_SUBSHELL == 0 ]] || return 0
    for ((frame = 1; frame < ${#BASH_SOURCE[@]}; frame++)); do
        [[ -z $line && ${BASH_SOURCE[frame]} == "$1" ]] && line=${BASH_LINENO[frame - 1]}
    done
    [[ -z $line ]] || echo "set-up stopped at line $line: $(sed -n "${line}p" "$1")" >&2
    exit "$__gpulaunch_status"
}
