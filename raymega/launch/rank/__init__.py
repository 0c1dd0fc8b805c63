"""The rank process under Ray: it joins the process group and runs the engine's loop. It imports no Ray."""
