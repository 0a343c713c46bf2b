# The only commands of the docs that the tests do not run as written. Each gets the nearest real check.

# CI runs these targets itself, or they take many minutes. The target must exist, with all that it needs.
make() { command make --dry-run --directory "$ROOT" "$@"; }

# An install takes minutes and would change this environment. Each extra that it names must exist.
pip() {
    python - "$@" <<'END'
import os, pathlib, re, sys, tomllib

project = tomllib.loads(pathlib.Path(os.environ["ROOT"], "pyproject.toml").read_text())["project"]
extras = re.findall(r"[\w-]+", ",".join(re.findall(r"\[(.*?)\]", " ".join(sys.argv))))
assert sys.argv[1] == "install" and set(extras) <= set(project["optional-dependencies"]), sys.argv
END
}

# The comparisons with peers take many minutes and rewrite a page. Their flags and topics must exist.
python() {
    if [[ "${1-} ${2-}" != "-m benchmarks.peers" ]]; then
        command python "$@"
        return
    fi
    local usage word
    usage=$(cd "$ROOT" && command python -m benchmarks.peers --help)
    for word in "${@:3}"; do grep --word-regexp --fixed-strings -e "$word" <<<"$usage"; done
}
