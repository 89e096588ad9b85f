# HANDOVER: delete this folder
