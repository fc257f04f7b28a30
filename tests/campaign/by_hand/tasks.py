"""Tasks of the awkward sorts. Each is a script, which depends on all that a user can change."""

from dataclasses import dataclass

# Under dispatcher, $CONTROL is set. A task then notes its starts and ends, waits at its gate, and fails if told to.
LIBRARY = """
tell() { [ -z "${CONTROL:-}" ] || echo "$1 $name $$" >>"$CONTROL/ledger"; }
half_way() {
    [ -n "${CONTROL:-}" ] || return 0
    if [ -e "$CONTROL/gates/$name" ]; then
        tell waits
        while [ -e "$CONTROL/gates/$name" ]; do sleep 0.03; done
    fi
    if rm "$CONTROL/failures/$name" 2>/dev/null; then tell fails; exit 1; fi
}
"""
_HEAD = """set -e
. {library}
name={name} word={word}
value="$word $1 $3 $T ${{U:-}} $2"
tell starts
"""
# In a graph. No two runs of a task have the same nonce, and a consumer notes those that it found, twice.
# Like most programs, it does not see that a producer is only half way: its result is there, and its nonce is not.
_FED = """results=$(cat /dev/null {results})
value="$value $(echo "$results" | cksum)" found=$(cat /dev/null {nonces} || :)
"""
_FEEDING = """echo "$name $$ $(date +%s%N)" >$name.nonce
{{ cat $name.nonce; [ -z "$found" ] || echo "$found"; cat /dev/null {nonces} || :; }} >$name.seen
"""
BODIES = {
    "appends": 'echo "1 $value" >>$name.out; half_way; echo "2 $value" >>$name.out',
    "skips": 'if [ ! -e $name.out ]; then echo "1 $value" >$name.out; half_way; echo "2 $value" >>$name.out; fi',
    "has_scratch": 'mkdir -p tmp; echo "1 $value" >>tmp/x; half_way; echo "2 $value" >>tmp/x; cp tmp/x $name.out',
    "rewrites": (
        'echo "twice($(cat $name.state))" >$name.new; mv $name.new $name.state; half_way\n'
        'echo "$(cat $name.state) $value" >$name.out'
    ),
    "checkpoints": (
        "n=$(cat $name.restart 2>/dev/null || echo 0)\n"
        'while [ "$n" -lt 4 ]; do n=$((n + 1)); (trap "" TERM; echo "$n $value" >>$name.out\n'
        "echo $n >$name.new; mv $name.new $name.restart); [ $n != 2 ] || half_way; done"
    ),
    "has_steps": 'cat $name.first >>$name.out; half_way; echo "2 $value" >>$name.out',
}


@dataclass(frozen=True)
class Task:
    name: str
    folder: str
    sort: str
    everything: bool = False  # `*` for its inputs and its outputs.
    version: int = 0
    producers: tuple | None = None  # In a graph: the folder and the name of each.
    keeps_its_nonce: bool = False  # On the machine.

    def read(self, ending):
        """Of its producers' files."""
        return [
            f"{name}.{ending}" if folder == self.folder else f"../{folder}/{name}.{ending}"
            for folder, name in self.producers or ()
        ]

    def path(self, ending):
        return f"{self.folder}/{self.name}.{ending}"

    def script(self, library, word):
        body = BODIES[self.sort] + "\n"
        if self.producers is not None:
            body = "".join([_FED, "{body}", _FEEDING]).format(
                body=body, results=" ".join(self.read("out")), nonces=" ".join(self.read("nonce"))
            )
        return _HEAD.format(library=library, name=self.name, word=word) + body + "tell ends\n"

    def steps(self, helper):
        read = f"in=$(cat {self.name}.in); helped=$(sh {helper})"
        main = f'{read}; sh {self.name}.sh v{self.version} "$helped" "$in"'
        first = f'{read}; echo "first $in $T $helped" >>{self.name}.first'
        return [first, main] if self.sort == "has_steps" else [main]

    def declaration(self, helper, in_place, state_is_an_output):
        """In place, nobody declares the script."""
        name = self.name
        inputs, outputs = [f"{name}.in", *([] if in_place else [f"{name}.sh"])], [f"{name}.out"]
        if self.sort == "rewrites":
            inputs.append(f"{name}.state")
            outputs += [f"{name}.state"] if state_is_an_output else []
        if self.sort == "has_steps" and self.folder != name:
            outputs.append(f"{name}.first")
        if self.producers is not None:
            outputs += [f"{name}.seen", *([] if self.keeps_its_nonce else [f"{name}.nonce"])]
        return {
            "command": self.steps(helper),
            "task_work_path": self.folder,
            "forward_files": [*(["*"] if self.everything else inputs), *self.read("out"), *self.read("nonce")],
            **({"remote_outputs": [f"{name}.nonce"]} if self.keeps_its_nonce else {}),
            "backward_files": ["*"] if self.everything else outputs,
            "checkpoint_files": [f"{name}.restart"] if self.sort == "checkpoints" else [],
        }
