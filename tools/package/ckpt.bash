# shellcheck shell=bash
# Bash completion for ckpt. It reads --help, so it always fits the installed release.
_ckpt() {
  local program=${1/#\~\//$HOME/} word=$2 previous=$3 choices=
  if ((COMP_CWORD == 1)) && [[ $word == -* ]]; then
    choices="--help --version"
  elif ((COMP_CWORD == 1)); then
    choices=$("$program" --help | sed -n '/^Subcommands:/,$ s/^  \([a-z]\+\) .*/\1/p')
  elif [[ $previous == --pid ]]; then
    choices=$(cd /proc && echo [0-9]*)
  elif [[ ${COMP_WORDS[1]} != run || " ${COMP_WORDS[*]:0:COMP_CWORD} " != *" -- "* ]]; then
    local help
    help=$("$program" "${COMP_WORDS[1]}" --help 2>/dev/null)
    if [[ $word == -* ]]; then
      choices=$(sed -n 's/^  \(-.,\)\?\(--[a-z-]\+\).*/\2/p' <<<"$help")
    elif [[ $previous == --* ]]; then
      choices=$(awk -v option="$previous" '$1 == option && gsub(/\|/, " ", $2) { print $2 }' <<<"$help")
    fi
  fi
  mapfile -t COMPREPLY < <(compgen -W "$choices" -- "$word")
}
complete -o default -F _ckpt ckpt
