"""`tune workload --devices 0,1` on the tests' cards. Its arguments: a folder, and a mishap."""

import signal
import sys
from pathlib import Path

from tests.support import small_space
from tests.tuning.cluster.cards import TIMES, Cards
from tuner._cli import main
from tuner._gpu import device
from tuner._tuning.cluster import coordinator

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
    folder = Path(sys.argv[1])
    (folder / "shapes").write_text("m,n,k\n128,64,64\n256,64,64\n")
    space = small_space(folder / "space.toml", raster=list(TIMES))
    device.describe = lambda _: None
    coordinator.Hardware = lambda: Cards(folder, sys.argv[2])
    options = "--devices", "0,1", "--db", folder / "test.db", "--space", space, "--budget", "5m", "--json"
    main(["workload", *map(str, (folder / "shapes", *options))])
