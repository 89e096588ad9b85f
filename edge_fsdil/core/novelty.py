class Novelty: pass
