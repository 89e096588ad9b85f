NOT_FINITE=""
def check_shots(task): return []
def check_result(*a): return []
def check_held_out(*a): return []
