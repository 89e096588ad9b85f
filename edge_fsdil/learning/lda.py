def statistics_head(*a): raise NotImplementedError
