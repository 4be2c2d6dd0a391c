import random
from pathlib import Path

import pytest

from tests.support.folders import SKILL, plant
from wisp.failures import Refusal
from wisp.project.skills import MAX_SKILL_BYTES, Skill, find_skills, split_front_matter


@pytest.mark.parametrize(
    ("front", "description"),
    [
        ("description: a: b", "a: b"),
        ("description: >\n  a\n\n  b: c\nlicense: MIT", "a b: c"),
        ("description: |- # note\n  a\n  # b", "a # b"),
        ("description: a\n  b\n# note\nname: x", "a b"),
        ("description:\n  'it''s'", "it's"),
        ('description: "a \\"b\\"\\n\\u00e9" # note', 'a "b" é'),
        ('description: "a\n  b"', "a b"),
        ('description: "a" or "b"', '"a" or "b"'),
        ('description: "C:\\dir"', "C:\\dir"),
        ('description: "\\ud83d"', "\ufffd"),
        ("description: Use for C# and bug #12", "Use for C# and bug #12"),
        ("Description:a", "a"),
        ("  name: x\n  description: a", "a"),
        ("description: a\nmetadata:\n  description: b\ntools:\n- c", "a"),
    ],
)
@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff\n" + text.replace("\n", " \r\n")])
def test_front_matter_is_read_as_its_author_meant_it(tmp_path, front, description, saved):
    path = ".claude/skills/one/SKILL.md"
    folder = plant(tmp_path, {path: saved(f"---\n{front}\n---\n\nBody\n")})
    assert find_skills(folder) == ([Skill("one", description, path, "Body", ".claude/skills/one")], [])


def test_a_rule_in_the_body_is_part_of_the_body():
    assert split_front_matter("---\na: b\n---\none\n---\ntwo") == ({"a": "b"}, "one\n---\ntwo")


def test_any_front_matter_gives_one_line_fields_and_the_same_body():
    rng = random.Random(0)
    pieces = ["description", ":", ": ", "\n", "\n  ", ">", "|", '"', "'", "\\", "#", "a", "\t", "\\u", "- "]
    for _ in range(3000):
        fields, body = split_front_matter(f"---\n{''.join(rng.choices(pieces, k=12))}\n---\nBody")
        assert body == "Body" and not any("\n" in value for value in fields.values())


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("Just text", "does not start with front matter"),
        ("", "does not start with front matter"),
        ("---\ndescription: a\nBody", "never closed"),
        ("---\nname: a\n---\nBody", "no description"),
        ("---\ndescription: a\n---\n", "no text"),
        ((SKILL + "é").encode("latin-1"), "not UTF-8"),
        (SKILL + "x" * MAX_SKILL_BYTES, "256 KiB"),
        (Path("../../../../SKILL.md"), "outside the Project"),
        (Path("gone"), "No such file"),
        (None, "folder"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_broken_skill_is_reported_and_harms_no_other(tmp_path, content, cause):
    (tmp_path / "SKILL.md").write_text(SKILL)
    tree = {".agents/skills/bad/SKILL.md": content, ".agents/skills/good/SKILL.md": SKILL}
    [good], [bad] = find_skills(plant(tmp_path / "project", tree))
    assert (good.name, bad.name, bad.path) == ("good", "bad", ".agents/skills/bad/SKILL.md")
    assert cause in bad.error


def test_of_two_skills_with_one_name_the_first_place_wins(tmp_path):
    places = {".settings/skills": "a", ".agents/skills": "ab", ".claude/skills": "abc", "../shared": "abcd"}
    tree = {f"{place}/{name}/SKILL.md": SKILL for place, names in places.items() for name in names}
    tree |= {"../shared/README.md": "", "../shared/.git/config": ""}
    skills, broken = find_skills(plant(tmp_path / "project", tree, [tmp_path / "shared", "/no/such"]))
    assert not broken
    assert [skill.path for skill in skills] == [
        ".settings/skills/a/SKILL.md",
        ".agents/skills/b/SKILL.md",
        ".claude/skills/c/SKILL.md",
        str(tmp_path / "shared/d/SKILL.md"),
    ]


def test_a_link_may_lead_out_of_a_skill_path_but_not_out_of_the_project(tmp_path):
    link = tmp_path / "store/one"
    plant(tmp_path, {"store/one/SKILL.md": SKILL, "shared/a": link})
    tree = {"extra/b": link, ".claude/skills": tmp_path / "store"}
    folder = plant(tmp_path / "project", tree, [tmp_path / "shared", tmp_path / "project/extra"])
    skills, broken = find_skills(folder)
    assert [skill.name for skill in skills] == ["a"]
    assert [skill.path for skill in broken] == [".claude/skills", "extra/b/SKILL.md"]


def test_a_folder_name_that_is_not_utf8_still_gives_a_usable_skill(tmp_path):
    [skill], _ = find_skills(plant(tmp_path, {".agents/skills/caf\udce9/SKILL.md": SKILL}))
    assert skill.name == "caf\ufffd"


@pytest.mark.parametrize(
    ("body", "arguments", "message"),
    [
        ("Do $ARGUMENTS, $ARGUMENTS.", r"\1 $ARGUMENTS", r"Do \1 $ARGUMENTS, \1 $ARGUMENTS."),
        ("Do it.", "now", "Do it.\n\nnow"),
        ("Do it.", "", "Do it."),
    ],
)
def test_arguments_are_put_in_or_appended(body, arguments, message):
    assert Skill("", "", "", body, "").message(arguments) == message


def test_arguments_cannot_be_multiplied_without_bound():
    with pytest.raises(Refusal, match="arguments is too long"):
        Skill("", "", "", "$ARGUMENTS" * 10_000, "").message("x" * 10**6)


def test_a_skill_path_among_the_dot_entries_of_a_project_at_home_loads_once(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    folder = plant(tmp_path, {".agents/skills/mine/SKILL.md": SKILL}, [tmp_path / ".agents/skills"])
    [skill], broken = find_skills(folder)
    assert (skill.path, broken) == (str(tmp_path / ".agents/skills/mine/SKILL.md"), [])
    assert not find_skills(plant(tmp_path, {}))[0]
