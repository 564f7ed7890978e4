"""ZeRO-3 on ready-made partitions. Every use of DeepSpeed's internals lives here."""
