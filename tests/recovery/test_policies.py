"""Recovery beside the other tools."""

from engine import default_argument_parser
from engine.utils.explaining import is_explaining


def test_a_script_may_have_its_own_flags_of_the_same_names():
    parser = default_argument_parser()
    parser.add_argument("--explain", action="store_true")
    parser.add_argument_group().add_argument("--min-machines", default="all")
    args = parser.parse_args(["--explain"])
    assert (args.explain, args.min_machines) == (True, "all")
    assert not is_explaining()
