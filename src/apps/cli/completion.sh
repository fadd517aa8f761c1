# Completion for abreast and its recipes, in bash or zsh: source <(abreast completion)
# It reads each program's --help, so it knows whatever that does.

_abreast() {
  local program=${COMP_WORDS[0]/#\~/$HOME} word=${COMP_WORDS[COMP_CWORD]} words
  local previous=${COMP_WORDS[COMP_CWORD - 1]}
  # Bash makes three words of --option=value.
  if [[ $word == = ]]; then word=; elif [[ $previous == = ]]; then previous=${COMP_WORDS[COMP_CWORD - 2]}; fi

  if ((COMP_CWORD == 1)); then
    words="$("$program" --help 2>/dev/null | sed -En 's/^  ([a-z]+) .*/\1/p') --help --version"
  elif [[ $word == -* ]]; then
    words=$("$program" "${COMP_WORDS[1]}" --help 2>/dev/null | sed -En 's/^ +(-h, ?)?(--[a-z-]+).*/\2/p')
  elif [[ $previous =~ ^--[a-z-]+$ ]]; then
    words=$("$program" "${COMP_WORDS[1]}" --help 2>/dev/null |
      sed -En "s/^ +$previous ([a-z][a-z0-9]*(\|[a-z][a-z0-9]*)+)( .*)?\$/\1/p" | tr '|' ' ')
  fi
  # With no match, the shell offers files.
  COMPREPLY=($(compgen -W "${words-}" -- "$word"))
}

if [[ -n ${ZSH_VERSION-} ]]; then autoload -U +X bashcompinit && bashcompinit; fi
complete -o default -F _abreast abreast abreast-speech abreast-detect
