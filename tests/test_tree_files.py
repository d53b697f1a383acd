import json
import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openpyxl import Workbook, load_workbook

from protect.cli import main
from protect.hierarchy.building import TreeBuilder, tree_from_paths
from protect.hierarchy.files import read_tree, tree_bytes
from protect.hierarchy.reading import Reading
from protect.hierarchy.tree import name_key

EXPECTED = {"animal > bird > owl", "animal > bird > águila", "animal > 猫", "vehicle > boeing 737"}
RANKS = [["animal", "bird", "owl"], ["animal", "bird", "Águila"], ["animal", "猫", ""], ["vehicle", "Boeing 737", ""]]
LINKS = "bird,animal\nowl,bird\nÁguila,bird\n猫,animal\nBoeing 737,vehicle\n"
ROWS = "".join(",".join(row) + "\n" for row in RANKS)
NESTED = {"animal": {"bird": ["owl", "Águila"], "猫": None}, "vehicle": ["Boeing 737"]}
NODES = [(1, "animal", None), (2, "bird", 1), (3, "owl", 2), (4, "Águila", 2), (5, "猫", 1), (6, "vehicle", None), (7, "Boeing 737", 6)]  # fmt: skip
RECORDS = [{"id": id_, "name": name, "parent_id": parent, "colour": [1, 2]} for id_, name, parent in NODES]
PATHS = ROWS.replace(",\n", "\n").replace(",", " > ").splitlines()


def children_of(parent):
    return [(id_, name) for id_, name, above in NODES if above == parent]


def nested_records(name_field, children_field, parent=None):
    return [
        {name_field: name, children_field: nested_records(name_field, children_field, id_)}
        for id_, name in children_of(parent)
    ]


FORMS = {
    "rows.json": json.dumps(RECORDS),
    "rows.jsonl": "\n\n".join(map(json.dumps, RECORDS)),
    "wrapped.yaml": "version: 3\ncategories: " + json.dumps(RECORDS),
    "keyed.json": json.dumps({f"k{id_}": {"name": name, "parent": up and f"k{up}"} for id_, name, up in NODES}),
    "child_ids.json": json.dumps(
        [{"id": id_, "name": name, "child_ids": [c for c, _ in children_of(id_)]} for id_, name, _ in NODES]
    ),
    "adjacency.yaml": "bird: [owl, Águila]\nanimal: [bird, 猫]\nvehicle: [Boeing 737]\n",
    "pairs.json": json.dumps([line.split(",") for line in LINKS.splitlines()]),
    "pandas.csv": ",id,parent_id,name\n"
    + "".join(f"{i - 1},{i},{f'{up}.0' if up else ''},{n}\n" for i, n, up in NODES),
    "own_ids.csv": "Ref,Parent,Name\n" + "".join(f"x{i},{f'x{up}' if up else ''},{n}\n" for i, n, up in NODES),
    "dashed.txt": "".join(f"{17 * i + 3} - {path}\n" for i, path in enumerate(PATHS)),
    "counted.txt": "".join(f"{path} {i}\n" for i, path in enumerate(PATHS)),
    "numbered.csv": "".join(f"{17 * i + 3};{';'.join(row)}\n" for i, row in enumerate(RANKS)),
    "keywords.txt": "[animal]\n\t{beast}\n\tbird\n\t\towl\n\t\tÁguila\n\t猫\nvehicle\n\tBoeing 737\n",
    "drawn.txt": "animal\n├── bird\n│   ├── owl\n│   └── Águila\n└── 猫\nvehicle\n└── Boeing 737\n",
    "links.csv": "child,parent\n" + LINKS,
    "headless.csv": LINKS,
    "bom.csv": "\ufeffChild;Parent\r\n" + LINKS.replace(",", ";").replace("\n", "\r\n\r\n"),
    "titled.csv": "Our taxonomy, 2027\n\nchild,parent\n" + LINKS + ",\n",
    "declared.csv": "sep=|\nname|parent\n" + LINKS.replace(",", "|"),
    "reversed.tsv": "parent\tchild\n" + "".join("\t".join(line.split(",")[::-1]) + "\n" for line in LINKS.splitlines()),
    "rooted.csv": "child,parent\nroot,\nanimal,root\nvehicle,root\n" + LINKS,
    "cased.csv": "CHILD, PARENT\n" + LINKS.replace(",bird", ", BIRD "),
    "ids.csv": "id,name,parent_id\n3,owl,2\n1,animal,0\n2,bird,1\n4,Águila,2\n5,猫,1\n6,vehicle,\n7,Boeing 737,6\n",
    "ranks.csv": "Kingdom,Class,Species\n" + ROWS,
    "ranks_headless.csv": ROWS.replace(",\n", "\n"),
    "ranks_titled.csv": "Taxonomy,,\n,,\nLevel 1,Level 2,Level 3\n" + ROWS,
    "ranks_noted.csv": "id,l1,l2,l3,notes\n" + "".join(f"{i},{','.join(row)},x\n" for i, row in enumerate(RANKS)),
    "ranks_merged.csv": "l1,l2,l3\nanimal,bird,owl\n,,Águila\n,猫,\nvehicle,,Boeing 737\n",
    "ranks_finest_first.csv": "species,class,kingdom\n" + "".join(",".join(row[::-1]) + "\n" for row in RANKS),
    "excel.txt": "l1\tl2\tl3\n" + ROWS.replace(",", "\t"),
    "paths.txt": "# a comment\n" + ROWS.replace(",\n", "\n\n").replace(",", " > "),
    "tight.txt": ROWS.replace(",\n", "\n").replace(",", ">"),
    "mixed.txt": "```\nanimal\xa0>\xa0bird > owl\nＡnimal>bird.>Águila\nanimal -> 猫\nvehicle > Boeing 737\n```",
    "slashes.txt": ROWS.replace(",", "/"),
    "paths.csv": "path\n" + ROWS.replace(",\n", "\n").replace(",", " > "),
    "outline.txt": "animal\n\tbird\n\t\towl\n\t\tÁguila\n\t猫\nvehicle\n\tBoeing 737\n",
    "nested.JSON": json.dumps(NESTED, indent="\t"),
    "map.json": json.dumps(dict(line.split(",") for line in LINKS.splitlines())),
    "records.json": json.dumps([dict(zip(("name", "parent"), x.split(","), strict=True)) for x in LINKS.splitlines()]),
    "nested.yaml": "animal:\n  - bird: [owl, Águila]\n  - 猫\nvehicle:\n  Boeing 737:\n",
}


def read(tmp_path, name, content, /, **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_tree(tmp_path / name, Reading(**options))


def leaf_paths(tree):
    return {name_key(tree.full_name(leaf)) for leaf in tree.leaf_nodes}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_tree(tmp_path, name):
    assert leaf_paths(read(tmp_path, name, FORMS[name])) == EXPECTED


def test_a_workbook_with_a_title_and_merged_cells(tmp_path):
    book = Workbook()
    for row in [["Taxonomy"], [], ["Kingdom", "Class", "Species"], *RANKS, [None, 747]]:
        book.active.append([None, *row])
    book.active.merge_cells("B4:B6")
    book.create_sheet("Notes", 0).append(["Exported last week"])
    book.save(tmp_path / "tree.xlsx")
    assert leaf_paths(read_tree(tmp_path / "tree.xlsx")) == EXPECTED | {"vehicle > 747"}


LAUGHS = "a0: &a0 [x, y]\n" + "".join(f"a{i}: &a{i} [{', '.join([f'*a{i - 1}'] * 9)}]\n" for i in range(1, 12))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "child,parent\na,b\nb,c\nc,a\n", "line 2: 'a' is its own ancestor"),
        ("t.csv", "child,parent\ncrane,bird\nowl,bird\ncrane,machine\n", "line 4: 'crane' has a second parent"),
        ("t.csv", "id,parent_id,name\n1,,a\n2,1,b\n3,9,c\n", "line 4: the parent of 'c', 9, is no row's id"),
        ("t.csv", "Reich,Klasse,Art\n" + ROWS, "cannot tell whether 'Reich, Klasse, Art' is a header"),
        ("t.csv", 'child,parent\n"a,b\nc,d\n', "quotation mark"),
        ("t.csv", "child,parent\nÁguila,bird\n".encode("cp1252"), "Save it as UTF-8"),
        ("t.csv", "child,parent\n", "holds no names"),
        ("t.csv", "\n\n", "is empty"),
        ("t.txt", "a > b\n" + "x" * 301, "line 2.*over 300 characters"),
        ("t.txt", "/".join(map(str, range(101))), "more than 100 levels"),
        ("t.json", "[" * 50_000, "nested more than"),
        ("t.json", '{"a": ', "cannot be parsed"),
        ("t.json", '{"a": "b"}', "cannot tell which"),
        ("t.yaml", "&a [*a]", "contains itself"),
        ("t.yaml", LAUGHS, "more than 4,000,000 values"),
        ("t.csv", "id,parent_id,name\n1,,a\n2,1,b\n2,1,c\n", "'c' has the same id as 'b'"),
        ("t.csv", "id,parent_id\n1,\n2,1\n", "ids but no names"),
        ("t.csv", "species,name\nBubo,owl\nMilvus,kite\nGrus,crane\nPica,magpie\n", "'species' nests nothing"),
        ("t.csv", "level,name\n1,bird\n2,owl\n2,kite\n", "'level' holds ids"),
        ("t.json", '{"0": "crane", "1": "owl", "2": "kite", "3": "jay", "4": "crane"}', "2 ids have the name"),
        ("t.json", '{"crane": "bird", "owl": "bird", "crane": "machine"}', "'crane' twice"),
        ("t.jsonl", '{"name": "a"}\n{"name":\n', "line 2 cannot be parsed"),
        ("t.txt", "F/A-18\nSpitfire\nTornado\nMirage\nHarrier\n", "whether 'F/A-18' is one name"),
        ("t.txt", "{0: 'owl',\n 1: 'kite'}", "markup or code"),
        ("t.xml", "<tree/>", "cannot be read"),
        ("t.xlsx", "no workbook", "not an xlsx"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_faulty_file_gets_its_cause(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, name, content)


UNCLEAR = {
    "german.csv": ("Reich,Klasse,Art\n" + ROWS, {"ranks": ["Reich", "Klasse", "Art"]}),
    "status.csv": ("class,order,species,status\n" + ROWS.replace("\n", ",rare\n"), {"ranks": ["1", "2", "3"]}),
    "kids.json": (json.dumps(nested_records("word", "kids")), {"name": "word", "children": "kids"}),
    "boss.csv": (
        "ref,boss,term\n" + "".join(f"{id_},{up or ''},{name}\n" for id_, name, up in NODES),
        {"id": "ref", "parent": "boss", "name": "term"},
    ),
    "parts.json": (json.dumps({"tags": RECORDS, "users": [{"id": 1, "name": "Ada"}]}), {"children": "tags"}),
}


@pytest.mark.parametrize("name", UNCLEAR)
def test_an_unclear_file_is_asked_about_and_read_with_options(tmp_path, name):
    content, options = UNCLEAR[name]
    with pytest.raises(ValueError, match=r"(?s)Its fields are.*protect tree show"):
        read(tmp_path, name, content)
    assert leaf_paths(read(tmp_path, name, content, **options)) == EXPECTED
    with pytest.raises(ValueError, match="no field 'typo'"):
        read(tmp_path, name, content, children="typo")


def test_the_command_in_the_error_can_be_copied(tmp_path, capsys):
    file = tmp_path / "my shop.csv"
    file.write_text("Item name (en),SKU,Aisle's sign\nleek,51,veg\nkale,17,veg\nplum,88,fruit\n")
    assert main(["tree", "show", str(file)]) == 1
    message = capsys.readouterr().err
    assert "Aisle's sign: 'veg', 'fruit'" in message
    assert main(shlex.split(message.splitlines()[-1])[1:]) == 0
    assert tuple(capsys.readouterr()) == (
        "veg\n├── leek\n└── kale\nfruit\n└── plum\n",
        "3 leaves, 5 nodes, 2 levels, 2 at the top, such as 'veg > leek'\n",
    )


@pytest.mark.parametrize("suffix", ["txt", "csv", "json"])
def test_a_second_file_names_the_ids(tmp_path, suffix):
    names = tmp_path / f"names.{suffix}"
    contents = {
        "txt": "".join(f"{id_} {name}\n" for id_, name, _ in NODES),
        "csv": "name,id\n" + "".join(f"{name},{id_}\n" for id_, name, _ in NODES),
        "json": json.dumps({name: id_ for id_, name, _ in NODES}),
    }
    names.write_text(contents[suffix])
    edges = "".join(f"{id_} {parent}\n" for id_, _, parent in NODES if parent)
    with pytest.raises(ValueError, match="--names"):
        read(tmp_path, "edges.txt", edges)
    assert leaf_paths(read(tmp_path, "edges.txt", edges, names=names)) == EXPECTED
    assert leaf_paths(read(tmp_path, "edges.txt", "1 0\n" + edges, names=names, id="1", parent="2")) == EXPECTED
    with pytest.raises(ValueError, match="no name for 1 of the ids, such as 9"):
        read(tmp_path, "edges.txt", edges + "9 1\n", names=names)


def test_a_parent_0_that_has_a_name_is_a_node(tmp_path):
    (tmp_path / "names.txt").write_text("0 bird\n1 owl\n2 kite\n")
    tree = read(tmp_path, "t.csv", "id,parent_id\n1,0\n2,0.0\n", names=tmp_path / "names.txt")
    assert leaf_paths(tree) == {"bird > owl", "bird > kite"}


@pytest.mark.parametrize(
    ("name", "content", "leaves"),
    [
        ("digits.txt", "0\n1\n2\n", {"0", "1", "2"}),
        ("sizes.txt", "size 1\nsize 2\n", {"size 1", "size 2"}),
        ("jets.csv", "child,parent\n737,boeing\n747,boeing\n", {"boeing > 737", "boeing > 747"}),
        ("headed.txt", "label\nowl\n", {"owl"}),
        ("cups.txt", "cups\n  tall, thin\n  red/blue\n  short, wide/deep\n", {"cups > tall, thin", "cups > red/blue", "cups > short, wide/deep"}),
        ("scenes.txt", "/m/moor\n/p/pool/indoor\n", {"moor", "pool > indoor"}),
        ("super.json", '[{"id": 1, "name": "person", "supercategory": "person", "isthing": 1}]', {"person > person"}),
        ("mixed.yaml", "bird:\n- {name: owl, text: a night owl}\n- kite\n", {"bird > owl", "bird > kite"}),
        (
            "taxa.tsv",
            "taxonID\tscientificName\ttaxonRank\tgenus\tfamily\ttaxonomicStatus\n"
            "a\tBubo Duméril\tgenus\tBubo\tStrigidae\t\nb\tBubo bubo\tspecies\tBubo\tStrigidae\t\n"
            "c\tStrix bubo\tspecies\tBubo\tStrigidae\tSYNONYM\n",
            {"strigidae > bubo > bubo bubo"},
        ),
    ],
)  # fmt: skip
def test_names_are_told_from_what_surrounds_them(tmp_path, name, content, leaves):
    assert leaf_paths(read(tmp_path, name, content)) == leaves


def test_yaml_scalars_stay_names(tmp_path):
    assert read(tmp_path, "t.yaml", "code: [no, 1.10, 007]").leaf_texts == ["no", "1.10", "007"]


def test_one_name_under_two_parents(tmp_path):
    tree = read(tmp_path, "t.txt", "bird > crane\nmachine > crane\nbird > owl | a night owl\n")
    assert tree.leaf_texts == ["crane, a type of bird", "crane, a type of machine", "a night owl"]
    assert tree.path(tree.find("Machine/crane")) == ["machine", "crane"]
    with pytest.raises(ValueError, match="'bird > crane' or 'machine > crane'"):
        tree.find("crane")
    with pytest.raises(ValueError, match="nearest is 'owl'"):
        tree.find("owll")


def test_a_name_that_repeats_under_a_repeated_parent():
    tree = tree_from_paths(
        [["men", "shoe", "boot"], ["women", "shoe", "boot"], ["boot"], ["ape", "Gorilla", "gorilla"]]
    )
    assert tree.leaf_texts == ["boot, a type of men shoe", "boot, a type of women shoe", "boot", "gorilla"]


def trees(alphabet):
    names = st.text(alphabet, min_size=1, max_size=6).filter(name_key) | st.sampled_from(["name", "no", "id", "null"])

    def build(entries):
        builder = TreeBuilder()
        for path, text in dict(entries).items():
            node = builder.add_path(path)
            builder.add_path(path, f"text {node}" if text else "")
        return builder.build()

    return st.lists(st.tuples(st.lists(names, min_size=1, max_size=4).map(tuple), st.booleans()), min_size=1).map(build)


@pytest.mark.parametrize("suffix", [".txt", ".csv", ".tsv", ".xlsx", ".json", ".yaml"])
@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(data=st.data())
def test_what_is_written_reads_back(tmp_path_factory, suffix, data):
    tree = data.draw(trees("abÁ猫1 ,;/='\"#-:" + ("" if suffix == ".txt" else "><|")))
    try:
        content = tree_bytes(tree, suffix)
    except ValueError:
        assert suffix == ".txt"
        return
    again = read(tmp_path_factory.mktemp("tree"), f"tree{suffix}", content)
    described = [{(*t.path(node), t.texts[node]) for node in range(1, len(t))} for t in (tree, again)]
    assert described[0] == described[1]


def test_formulas_stay_text(tmp_path):
    tree = tree_from_paths([["=1+1", "@x"]])
    assert b"'=1+1" in tree_bytes(tree, ".csv")
    (tmp_path / "t.xlsx").write_bytes(tree_bytes(tree, ".xlsx"))
    assert load_workbook(tmp_path / "t.xlsx").active["C2"].data_type == "s"


def test_show_and_convert(tmp_path, photos, capsys):
    assert main(["tree", "convert", str(photos / "train"), str(tmp_path / "t.yaml")]) == 0
    assert main(["tree", "show", str(tmp_path / "t.yaml"), "--depth", "2"]) == 0
    assert capsys.readouterr().out == "animal\n├── bird …\n└── mammal …\ntree\nvehicle\n└── car\n"
    assert main(["tree", "convert", str(photos / "train"), str(tmp_path / "t.yaml")]) == 1
    assert "--force" in capsys.readouterr().err


@pytest.mark.parametrize("suffix", [".txt", ".csv", ".xlsx", ".json", ".yaml"])
def test_force_replaces_an_earlier_output(tmp_path, suffix):
    out = tmp_path / f"out{suffix}"
    for content in ("bird > crane\nmachine > crane\nbird > owl | a night owl\n", "fish > cod\n"):
        (tmp_path / "in.txt").write_text(content)
        assert main(["tree", "convert", str(tmp_path / "in.txt"), str(out), "--force"]) == 0
    assert leaf_paths(read_tree(out)) == {"fish > cod"}


THEIRS = {
    "model.json": json.dumps({"format_version": 1, "tree": tree_from_paths([["a", "b"]]).to_dict()}),
    "config.yaml": "TRAINER:\n  NAME: CoOp\n",
    "labels.csv": "path,label\na.jpg,owl\n",
    "by_hand.txt": "# ask Ada\nbird > owl\n",
    "model.safetensors": "\0",
}


@pytest.mark.parametrize("name", THEIRS)
def test_force_replaces_nothing_else(tmp_path, name, capsys):
    source, target = tmp_path / "in.txt", tmp_path / name
    source.write_text("fish > cod\n")
    target.write_text(THEIRS[name])
    for arguments in (["convert", source, target], ["build", source, "--out", target]):
        assert main(["tree", *map(str, arguments), "--force"]) == 1
        assert "not a tree that this command wrote" in capsys.readouterr().err
    assert target.read_text() == THEIRS[name]


def test_a_built_tree_does_not_replace_its_senses(tmp_path, capsys):
    assert main(["tree", "build", "in.txt", "--out", str(tmp_path / "s.csv"), "--senses", str(tmp_path / "s.csv")]) == 1
    assert "different files" in capsys.readouterr().err
