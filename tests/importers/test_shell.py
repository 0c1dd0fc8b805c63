"""The shell interpreter and the search for the training command."""

import os
import random
import shlex

import pytest

from raymega.errors import UserError
from raymega.importers.launch_command import find_launch
from raymega.importers.shell import interpret
from raymega.importers.text import clean, find_side_file


def last_words(text, **variables):
    return interpret(clean(text), "job.sh", variables).commands[-1].words[1:]


KNOWN = [
    ("A='x  y'; p $A \"$A\" '$A' \\$A \"\" a\\ b", ["x", "y", "x  y", "$A", "$A", "", "a b"]),
    ("a=1 b=2 c=3; p --x=$a/$b-$c.json `# why` \\\n  d\\\ne", ["--x=1/2-3.json", "de"]),
    ('E=; p ${U:--1} ${E:-a} ${E-b} ${U:+c} ${V:=d} $V "${1:-e f}" ${U:-${E:-g}}', ["-1", "a", "d", "d", "e f", "g"]),
    ('A=(a "b c" # no\n d); A+=(e); A[0]=z; p "${A[@]}" ${#A[@]} ${A[-1]}', ["z", "b c", "d", "e", "4", "e"]),
    ('A=(); p "${A[@]}" "$@" $#', ["0"]),
    ("declare -A M=([s]=1 [l]=2); K=l; p ${M[$K]} ${!K:-none}", ["2", "none"]),
    ("F=a/b.c.d; p ${F##*/} ${F%.*} ${F%%.*} ${F//./_} ${F:2:1} ${#F}", ["b.c.d", "a/b.c", "a/b", "a/b_c_d", "b", "7"]),
    ("n=7; ((n++)); let n+=2; p $((n*2+1)) $((-7/2)) $((2**3**2)) $((n>5?1:0))", ["21", "-3", "512", "1"]),
    ('x=b; if [ $x = a ]; then y=1; elif [[ $x == b* && ! -n "" ]]; then y=2; else y=3; fi; p $y', ["2"]),
    ('if [ -z "$U" ]; then U=4; fi; [ $U -gt 3 ] && V=a || V=b; p $V', ["a"]),
    ("case 7B in 1B|2B) n=1;; 7*) n=2;; *) n=3;; esac; p $n", ["2"]),
    ("s=; for i in a {1..2}; do s+=$i; done; for ((j=0;j<2;j++)); do s+=$j; done; p $s", ["a1201"]),
    ("i=0; while true; do i=$((i+1)); [ $i -lt 3 ] && continue; break; done; p $i", ["3"]),
    ("f() { local a=$1; b=$a$2; return; b=0; }; a=0; f 1 2; (b=5); p $a $b", ["0", "12"]),
    ("function f {\n p done in\n}\nf", ["done", "in"]),
    ("A=$(cat <<E\n--a it's\nE\n)\nread -r -d '' B <<E\n--b\nE\np $A $B", ["--a", "it's", "--b"]),
    ("C=\"p --a 'b c'\"; eval $C > log 2>&1", ["--a", "b c"]),
    ("a=1; if [ ! -f x ]; then a=2; exit 1; fi; cd x && b=3; p $a $b; exit; p", ["1", "3"]),
    ("#SBATCH --nodes=4\np $SLURM_NNODES", ["4"]),
    ("\ufeffjob.sh\r\n\r\n```bash\r\np “a b” \\ \r\n|\r\n|\r\n\u00a0–c\r\n|\r\n```", ["a b", "--c"]),
]


@pytest.mark.parametrize(("text", "expected"), KNOWN)
def test_words_are_those_that_bash_would_pass(text, expected):
    commands = [c for c in interpret(clean(text), "job.sh", {}).commands if c.words[0].text == "p"]
    assert [(word.text, word.unknown) for word in commands[-1].words[1:]] == [(word, None) for word in expected]


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("\nN=$(nproc)\np $((8 / N))", "$(nproc) on line 2 would run a command; give it with --var N=VALUE"),
        ("p $N/books", "$N on line 1 is not set"),
        ("N=<Specify path>_text\np $N", "<Specify path> is a placeholder, on line 1"),
        ("N=1\nif [ -f x ]; then N=2; fi\np $N", "the condition on line 2"),
        ("f() { N=1; grep -q a b && return; N=2; }; f; p $N", "cannot be decided"),
        ("N=0; while read x; do N=$((N+1)); done < f; p $N", "cannot be decided"),
        ("p $((1 / 0))", "not valid"),
    ],
)
def test_what_cannot_be_known_says_why_and_where(text, why):
    (word,) = last_words(text)
    assert why in word.unknown


def test_a_variable_from_the_user_fills_only_what_is_unknown():
    words = last_words("N=$(nproc); M=1; p $N $M $1", N="8", M="2", **{"1": "a"})
    assert [word.text for word in words] == ["8", "1", "a"]


def test_flags_before_an_undecided_addition_stay_known_with_their_lines():
    words = last_words('A="--a 1\n--b"\n[ -f x ] && A="$A --c"\np $A')
    assert [(word.text, word.line, bool(word.unknown)) for word in words[::2]] == [("--a", 1, False), ("--b", 2, False)]
    assert words[-1].unknown and "--c" in words[-1].text


def test_written_files_and_presets(tmp_path):
    (tmp_path / "t.json").write_text('{"a": SIZE}')
    text = 'n=2\ncat <<E > a\n"$n"\nE\necho b >> a\nsed "s/SIZE/$n/" t.json | sed s/a/b/ > c\nf() { echo $n; }'
    script = interpret(text, str(tmp_path / "job.sh"), {})
    assert script.files == {"a": '"2"\nb\n', "c": '{"b": 2}'}
    assert [word.text for word in script.call(*script.functions).commands[0].words] == ["echo", "2"]


@pytest.mark.parametrize(
    "text",
    [
        "\np 'open",
        "\nif true; then p",
        "\nwhile :; do :; done",
        "\nf() { f; }; f",
        "\nA=x; for i in {1..99}; do A=$A$A; done",
        "\np {1..999999999}",
        "\np " + "${a:-" * 99 + "}" * 99,
        "\n" + "( " * 999 + "p" + " )" * 999,
        "\nA='eval $A'; eval $A",
    ],
    ids=lambda text: text[1:20],
)
def test_broken_and_runaway_scripts_are_refused_with_their_line(text):
    with pytest.raises(UserError, match=r"^job\.sh, line 2: "):
        interpret(text, "job.sh", {})


@pytest.mark.parametrize(
    ("command", "world_size"),
    [
        ("python -u train.py --a 1", 1),
        ("time torchrun --standalone --nproc-per-node=4 --nnodes 2 train.py --a 1 |& tee log", 8),
        ("nsys profile -o out python -m torch.distributed.launch --nproc_per_node 2 train.py --a 1", 2),
        ("deepspeed --num_nodes 2 --num_gpus 8 --no_python python train.py --a 1", 16),
        ("deepspeed --include localhost:0,1 train.py --a 1", 2),
        ("deepspeed train.py --a 1", None),
        ("mpirun -np 6 python train.py --a 1", 6),
        ("#SBATCH -N 3\n#SBATCH --ntasks-per-node=4 # GPUs\nC='train.py --a 1'\nsrun bash -c 'python $C'", 12),
        ("python prepare.py; cp train.py x; torchrun --nproc_per_node $(nproc) train.py --a 1", None),
    ],
)
def test_launchers_are_unwrapped(command, world_size):
    launch = find_launch(interpret(command, "job.sh", {}))
    assert [word.text for word in (launch.program, *launch.arguments)] == ["train.py", "--a", "1"]
    assert launch.world_size == world_size


def test_side_files_are_found_by_three_rules(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "jobs/conf").mkdir(parents=True)
    for name in ("a", "jobs/conf/b", "jobs/c"):
        (tmp_path / name).touch()
    os.mkfifo(tmp_path / "pipe")
    found = [find_side_file(name, "jobs/job.sh") for name in ("a", "conf/b", "/gone/c", "pipe", "jobs")]
    assert [path and str(path) for path in found] == ["a", "jobs/conf/b", "jobs/c", None, None]


def test_any_quoted_text_comes_back_whole():
    rng = random.Random(0)
    for _ in range(200):
        words = ["".join(rng.choices("a $`'\"\\\n#(){};|&*é", k=rng.randrange(8))) for _ in range(3)]
        script = interpret(f'A=({shlex.join(words)}); p "${{A[@]}}"', "job.sh", {})
        assert [word.text for word in script.commands[0].words[1:]] == words


def mutant(rng):
    text = "\n".join(text for text, _ in rng.sample(KNOWN, 2))
    for _ in range(rng.randrange(1, 4)):
        at, other = rng.randrange(len(text) + 1), rng.choice(KNOWN)[0]
        start = rng.randrange(len(other))
        text = text[:at] + other[start : start + rng.randrange(8)] + text[at + rng.randrange(4) :]
    return text


def test_a_damaged_script_is_interpreted_or_refused(monkeypatch):
    monkeypatch.setattr("raymega.importers.shell.state.MAX_WORK", 2000)
    rng = random.Random(0)
    for _ in range(200):
        try:
            find_launch(interpret(clean(mutant(rng)), "job.sh", {}))
        except UserError as error:
            assert str(error).startswith("job.sh, line ")
