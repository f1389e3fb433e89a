"""The manual's recipe for Hydra."""

import pytest

from support import eventually, find, write


@pytest.mark.full
def test_a_hydra_script_takes_overrides_and_resumes_from_its_run_folder(cli):
    write("config.yaml", "optim: {lr: 0.1}\n")
    write(
        "train.py",
        """
        import logging, os, pathlib, time
        import hydra
        from hydra.core.hydra_config import HydraConfig

        @hydra.main(config_path=".", config_name="config", version_base=None)
        def main(config):
            saved = pathlib.Path(HydraConfig.get().runtime.output_dir, "last.txt")
            epoch = int(saved.read_text()) if saved.exists() else 0
            logging.info(f"lr {config.optim.lr} from epoch {epoch}")
            if not epoch:
                if os.environ["RANK"] == "0":
                    saved.write_text("7")
                for step in range(9000):
                    logging.info(f"step {step}")
                    time.sleep(0.5)

        main()
        """,
    )
    write(
        "job.yaml",
        """
        machines: 2
        command: train.py 'hydra.run.dir=${oc.env:GPULAUNCH_CHECKPOINT_DIR}'
        """,
    )
    cli("run", "job.yaml", "--detach", "--output", "out", "--", "optim.lr=0.01")
    eventually(lambda: any("last.txt" in p.read_text() for p in find("out/.generations", "*.json")))
    cli("preempt", "train", "--machine", 0, "--no-notice", "--yes")
    shown = cli("attach", "train").stdout
    assert shown.count("lr 0.01 from epoch 0") == 2 and shown.count("lr 0.01 from epoch 7") == 2
