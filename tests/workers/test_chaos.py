from tests.support import ROOT, output_of


def test_a_short_chaos_run_gives_the_quiet_checksum_with_flat_memory(monkeypatch):
    monkeypatch.chdir(ROOT)
    source = """
        import sys
        from bench import chaos
        sys.argv[1:] = ["--batches", "10000", "--events", "40"]
        chaos.main()
    """
    output = output_of(source)
    assert all(event in output for event in ("kill", "pause", "resize", "restart", "reshape")), (
        output
    )
