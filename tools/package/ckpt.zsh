#compdef ckpt
# Zsh completion for ckpt. It reads --help, so it always fits the installed release.
local -a choices
local previous=$words[CURRENT-1]

if (( CURRENT == 2 )); then
  choices=(${(f)"$($words[1] --help | sed -n '/^Subcommands:/,$ s/^  \([a-z]\+\) \+/\1:/p')"})
  _describe command choices
elif [[ $words[2] == run ]] && { (( ${words[(i)--]} < CURRENT )) || [[ $words[3] != -* ]] }; then
  local skipped=2
  [[ $words[3] == -* ]] && skipped=${words[(i)--]}
  shift $skipped words
  (( CURRENT -= skipped ))
  _normal
elif [[ $previous == --pid ]]; then
  _pids
else
  local help="$($words[1] $words[2] --help 2>/dev/null)"
  if [[ $PREFIX == -* ]]; then
    choices=(${(f)"$(sed -n 's/^  \(-.,\)\?\(--[a-z-]\+\).*/\2/p' <<<$help)"})
  elif [[ $previous == --* ]]; then
    choices=(${(s:|:)"$(awk -v option=$previous '$1 == option && $2 ~ /\|/ { print $2 }' <<<$help)"})
  fi
  if (( $#choices )); then compadd -a choices; else _files; fi
fi
